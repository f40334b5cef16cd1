"""Decision problems: a model plus roles, its simulator, its optima, its Gymnasium views and the catalogue."""
