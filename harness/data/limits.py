"""Size limits. Each is checked from a header or a file's size, before anything is decoded."""

MAX_IMAGE_PIXELS = 150_000_000
MAX_IMAGE_SIDE = 4096
MAX_ARRAY_BYTES = 16 * 2**30
MAX_CSV_BYTES = 2**30
MAX_CONFIG_BYTES = 2**20
MAX_CLASSES = 100_000
