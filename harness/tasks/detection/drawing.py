"""Drawing boxes on an image."""

from collections.abc import Sequence

from PIL import Image, ImageDraw
from torch import Tensor

from harness.core.task import as_picture
from harness.tasks.detection.matching import BOX, CLASS, Array

_RIGHT, _WRONG = "#1fd65f", "#ff4b3a"
_MOST_NAMES = 8
"""Only the first boxes are named. We chose the number so that the names do not hide the image."""
_FONT_SIZE = 14


def draw_boxes(image: Tensor, boxes: Array, names: Sequence[str], is_wrong: Array) -> Image.Image:
    """Draw the boxes in green, or in red with a cross before the name if they are wrong."""
    picture = as_picture(image)
    canvas, scale = ImageDraw.Draw(picture), picture.width / image.shape[2]
    # The first box is drawn last, so that it stays on top.
    for row in reversed(range(len(boxes))):
        x1, y1, x2, y2 = (boxes[row, BOX] * scale).tolist()
        colour, label = _WRONG if is_wrong[row] else _RIGHT, int(boxes[row, CLASS])
        canvas.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=2)
        if row < _MOST_NAMES:
            name = names[label] if 0 <= label < len(names) else str(label)
            text = ("x " if is_wrong[row] else "") + " ".join(name.split())[:20]
            corner = max(x1, 0) + 2, max(y1, 0)
            canvas.rectangle(canvas.textbbox(corner, text, font_size=_FONT_SIZE), fill=colour)
            canvas.text(corner, text, fill="black", font_size=_FONT_SIZE)
    return picture
