"""Where the task's data and models come from."""

from harness.tasks.inputs import TaskInputs


class DetectionInputs(TaskInputs):
    keeps_whole_images = True


INPUTS = DetectionInputs()
