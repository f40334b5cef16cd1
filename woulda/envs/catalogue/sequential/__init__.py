"""Problems of several steps."""
