"""The torch side of the built-in tasks.

A network's module has two functions. `load(path, trusted, precision)` returns its torch modules by name, and
`samples(path, trusted)` returns made-up inputs for each, on which the engines trace, check and warm it up.
"""
