"""A module's forward goes in. A graph of its operations comes out, with the guards under which that graph holds.

The tracer runs the forward's own code on stand-ins, so that nothing of the model runs or changes. Where a stand-in
could behave otherwise than the real value, the tracer refuses the code instead of imitating Python:

1. Only listed instructions are traced: no stores to attributes or items, and no `try` or `with` (bytecode.py).
2. Lists and dicts from outside the call are read-only (views.py).
3. Only a child module may be called without being traced. That is an *opaque call*. The one exception is a class
   whose instance the method returns at once (tracer.py).
4. Guards run before the call, so after an opaque call only the modules' own attributes may be read, and only those
   that its code does not assign to. They are checked again after it (state.py, writes.py).
5. No descriptor is evaluated. A module's plain properties are traced (state.py).
6. `is` may only test for None, and not where the result of an opaque call could be its subject (tracer.py).
7. A check that fails runs the original from its start, so none may follow a side effect (branches.py).
"""
