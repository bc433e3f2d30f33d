"""What a model is for. Each task is one folder with three parts:

- `inputs.py` reads the task's data and models. Its contract is `harness/tasks/inputs.py`.
- `task.py` reads a model's outputs for attacks and the judge. Its contract is `core/task.py`.
- `scoring.py` turns records into figures, without torch. Its contract is `core/scoring.py`.
"""
