"""One command that tries the project on a GPU, checks it against the CPU, and writes the figures.

steps.py        The commands that run, with their sizes and their shares of the time.
network.py      The model that is hardened and then given to the solver.
schedule.py     Running the steps in turn, within one deadline.
checks.py       Comparing the records of two runs, image by image.
figures.py      The file of results.
"""
