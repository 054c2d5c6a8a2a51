"""Results of `-`, `|` and `&` in dimensions other than 2.

`BoxComplex` and `BoxBallSolid` have exact charts. `MaskedSolid` is the fallback for all other operands.
"""
