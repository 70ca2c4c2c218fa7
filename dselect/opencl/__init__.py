"""What any OpenCL kernel needs: programs and their checks, buffers, launches, hardware limits and occupancy.

Every module here is private. Importing the package starts no driver.
"""
