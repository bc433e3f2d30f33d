"""`harden`: adversarial or certified training of a model that is trained already.

api.py              The Python entry point.
run.py              The command from end to end: load, train, save, and evaluate both models.
refusals.py         The models, data and threats that cannot be hardened.
job.py              Decides whether the run folder holds this training already, in part or whole.
images.py           Splits the training images, and reads them.
planning.py         Chooses the method, the learning rate, the length and the precision.
augmentation.py     Chooses whether to mirror and shift the training images.
loop.py             The training loop, which validates, goes back after a problem, and resumes.
state.py            Holds the progress and the validations, and picks the best weights.
recovery.py         Recognises divergence, collapse and catastrophic overfitting, and remedies them.
validation.py       Measures weights on the validation images.
losses.py           The training loss of each method.
adversary.py        Attacks a batch under one of the run's threat models.
interval_bounds.py  Differentiable interval bound propagation, for certified training.
trainee.py          Calls the model in the right mode and precision.
optimiser.py        Muon and AdamW.
saving.py           Writes the new weights.
"""
