"""Reference data sets. Each function returns `Split(train=(x, y), test=(x, y))`."""

from bnnkit.datasets.cifar import cifar10
from bnnkit.datasets.idx import fashion_mnist, mnist
from bnnkit.datasets.sources import Split
from bnnkit.datasets.tables import digits, uci, wine

__all__ = ["Split", "cifar10", "digits", "fashion_mnist", "mnist", "uci", "wine"]
