"""Branch and bound over ReLU splits, for one image under ℓ∞.

    search.py           The loop: split the worst subdomains, bound the halves, drop verified ones.
    reduced.py          The form of the network that all other files work on.
    reducing.py         Builds that form layer by layer, and tightens the intermediate bounds.
    beta_crown.py       The bound on a batch of subdomains, and the optimisation of its multipliers.
    cuts.py             Upper lines for ReLUs that are tighter than the chord.
    splitting.py        The choice of the ReLU to split.
    pool.py             The store of open subdomains.
    counterexamples.py  PGD from the points at which the bounds are lowest.
    leaves.py           A linear program for a subdomain in which every ReLU is split.
    matrix.py           Products with a matrix that may be sparse.

A tensor here has a row for each neuron or pixel, and a column for each subdomain of a batch.
"""
