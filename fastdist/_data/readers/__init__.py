"""From bytes to arrays and to tables of cells. No reader decides what a column means."""
