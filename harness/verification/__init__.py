"""Certified robustness: the methods of `--certify`, and the bounds that they use.

    contract.py     What the engine asks of a method, and what the method returns.
    linear.py       `linear`: CROWN and α-CROWN, whose mathematics is in `bounds/`.
    solver.py       `solver`: branch and bound, whose search is in `branching/`.
    smoothing.py    `smoothing`: the randomised smoothing of Cohen et al.
    graph/          The translation of a torch model into the layers that the bounds cover.

In this package a margin is the label's logit minus another class's, as in the literature on
verification, so an image is robust if all its margins are positive. The margin that attacks raise,
`Goal.margin`, has the opposite sign.
"""
