"""Size limits, which turn a wrong or damaged file into a quick refusal.

Most are checked from a header or a file's size, before anything is decoded. All are our own
choices. A higher limit admits more data, but lets a bad file use more memory before it is refused.
"""

MAX_IMAGE_PIXELS = 150_000_000
"""One image may have this many pixels. Pillow itself refuses about 179 million."""
MAX_IMAGE_SIDE = 4096
"""Images may be resized to at most this side."""
MAX_ARRAY_BYTES = 16 * 2**30
"""One array of an .npz file may be this large. Such an array is read into memory."""
MAX_NPY_BYTES = 256 * 2**30
"""An .npy file of images may be this large. Such a file is memory-mapped."""
MAX_LABEL_BYTES = 2**30
"""An .npy file of labels may be this large. Such a file is read into memory."""
MAX_ROW_BYTES = 2**29
"""The mean row of a Parquet row group may be this large."""
MAX_EXPANSION = 10
"""A Parquet column may unpack to this multiple of the file's stated uncompressed size."""
MAX_REPEATED_BYTES = 2**27
"""A Parquet column may unpack to this much more, since a repeated cell is stored only once."""
MAX_IMAGES = 20_000_000
"""An array, a table or a sampler may give this many images."""
MAX_DESCRIPTION_BYTES = 2**26
"""A class list, or a JSON file of a saved Hugging Face data set, may be this large."""
MAX_CSV_BYTES = 2**30
MAX_ANNOTATION_BYTES = 2**30
"""A JSON file of annotations may be this large. COCO's own for training has about half of it."""
MAX_CONFIG_BYTES = 2**20
MAX_CLASSES = 100_000
"""A numeric label must be below this. Larger numbers are mistakes or identifiers."""
