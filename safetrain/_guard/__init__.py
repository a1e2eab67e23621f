"""Find tracers that outlive their trace, and say what holds them."""
