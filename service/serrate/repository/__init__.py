"""From a repository's files to revisions in the cache, and which of them serve. It needs no torch.

`follower` drives the rest: `layout` and `settling` say what the source holds, `reconciler` decides what to do about
it, and `building` makes each `Revision`.
"""
