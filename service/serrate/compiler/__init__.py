"""From an archive to a prepared model in the cache: reading, analysis, passes and writing."""
