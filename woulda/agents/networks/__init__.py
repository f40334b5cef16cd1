"""The network that agents share, and offline deep Q-learning. Private modules need torch, and are imported late."""
