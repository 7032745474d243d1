"""Changes to a model that do not depend on its layout."""
