"""The cache on disk, whose entries are written whole, checked, and mapped by every process."""
