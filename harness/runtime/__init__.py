"""The process that a run lives in: its device, messages, plugins and crashes."""
