from tests.support.namespaces import is_isolated

# Ray runs only in a network namespace, where test_isolated.py starts another pytest.
collect_ignore = ["test_isolated.py"] if is_isolated() else ["inside"]
