"""Low-rank adapters: attach, split, fold, resize."""
