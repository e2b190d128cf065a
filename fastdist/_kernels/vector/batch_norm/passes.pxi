# Batch norm's four passes, with no Python in them. bench/driver.pyx includes them too.

include "tiling.pxi"
include "coefficients.pxi"
include "formulas.pxi"
include "bands.pxi"
include "sums.pxi"
include "sweeps.pxi"
include "channels.pxi"
