"""What runs inside the user's processes. It imports nothing of the tool.

Its modules load before torch does, and import it only inside functions. It works on any tier and
on stock, where it counts less: see `hooks`.
"""
