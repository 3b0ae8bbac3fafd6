"""A C++ kernel for plain dense nets on the CPU, whose steps cost less than a call to torch."""
