"""How ranks reach each other, and how their waiting is watched."""
