import pytest

from bnnkit.lab.job import Job


@pytest.fixture
def ran(monkeypatch):
    """The labels of the cells that this process has run."""
    labels, run = [], Job.run

    def spy(job, index):
        labels.append(job.cells[index].labels)
        return run(job, index)

    monkeypatch.setattr(Job, "run", spy)
    return labels
