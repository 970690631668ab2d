"""One module for each command of `unbroken`. The CLI imports only the one that is run."""
