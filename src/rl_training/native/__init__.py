"""Machine code without a C compiler: writing LLVM's language, compiling it and caching it."""
