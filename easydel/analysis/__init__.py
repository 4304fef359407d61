"""Reports: plain objects around pandas tables, for scripts and for the widgets."""
