"""Settings that suit a CPU. None changes a bit of any result, except the choice of kernel."""
