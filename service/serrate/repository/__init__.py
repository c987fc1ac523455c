"""From a repository's files to revisions in the cache."""
