"""Problems of one step."""
