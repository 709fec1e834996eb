from sb3_double_dueling.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
