"""The full-screen inspector.

`analyst` alone touches the model, on its own thread, and hands over the plain data of `survey`.
`browser` holds where the user is, `details`, `rows` and `overview` turn that into lines of text,
and `app` joins them to keys. So no key ever waits for the planner.
"""
