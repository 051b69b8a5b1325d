channels: [conda-forge]
dependencies:
  - python=3.12
  - pip:
      - -r requirements.txt
