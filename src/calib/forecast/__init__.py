"""A scenario and fitted models in, labelled figures out."""
