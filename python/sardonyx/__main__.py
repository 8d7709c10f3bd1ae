from sardonyx._cli import main

main()
