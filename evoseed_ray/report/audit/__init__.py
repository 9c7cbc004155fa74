"""The report of an audit: a ranking of models by the change that it takes to fool them."""
