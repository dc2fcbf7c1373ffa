"""A small typed SIMD language that emits LLVM IR."""
