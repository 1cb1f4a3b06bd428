"""Linear attention on a sequence that is split over ranks: the short convolution, and the gated delta rule."""
