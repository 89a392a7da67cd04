"""The job behind `hal demo`: reading a folder of text, and finding its most alike files."""
