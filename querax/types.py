"""Names for the array shapes that recur throughout querax."""

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

Image = Float[Array, "height width channels"]
Images = Float[Array, "batch height width channels"]
Batch = Float[np.ndarray, "batch height width channels"]  # Images on the host.
AnyImages = Images | Batch
Mask = Bool[Array, "height width"]
Field = Float[Array, "height width"]
Scores = Float[Array, " classes"]
Scalar = Float[Array, ""]
Count = Int[Array, ""]
Flag = Bool[Array, ""]
Key = PRNGKeyArray

# Settings of an attack that may be traced.
Real = float | Scalar
Whole = int | Count
