"""From an archive to a Signature and an Engine. `serrate.loading.load` has the steps in order."""
