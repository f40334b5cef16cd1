"""The network that agents share. Its module needs torch, so they import it only when they build one."""
