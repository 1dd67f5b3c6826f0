"""What all Triton back ends share. Importing a module from here loads Triton."""
