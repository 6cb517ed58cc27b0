"""Scripts that call a vendor's package in a process of its own.

Those packages print to standard output, abort on bad files, or need other releases of NumPy and torch. So the scripts
import nothing of qcore. Each works in the current folder, and takes its request as JSON in its one argument. To run a
model, it turns in.npz into out.npz for each line of its standard input, and then prints that line.
"""
