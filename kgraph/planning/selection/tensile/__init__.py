"""Reading the library-logic files of rocBLAS (Tensile) and hipBLASLt (TensileLite), and their bench lines."""
