"""From a run folder to tables, figures and one page. Needs neither torch nor Ray."""
