"""Records what passing checks give TE, for the ledger. Load it with `-p te_spy.plugin`."""
