# The compiler derives how mp splits the model from its graph. `meshwright plan` prints the result.
mp: auto
