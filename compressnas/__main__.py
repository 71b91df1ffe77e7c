from compressnas.cli import main

main()
