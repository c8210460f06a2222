- id: shapespec
  name: shapespec check
  description: Evaluate annotated functions on abstract arrays, and compare batches with the lock.
  entry: shapespec check
  # It imports your code, so it runs in your own environment, where your dependencies are.
  language: system
  # A change in one file can break a contract in another, so the whole project is checked.
  pass_filenames: false
  files: (\.py|(^|/)pyproject\.toml|\.lock)$
